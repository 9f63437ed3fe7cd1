def my_pass(module):
    print(f"// {len(module.entry)} instructions")
    return False
