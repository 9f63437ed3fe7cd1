from thunkwright.cli import main

main(prog_name="thunkwright")
