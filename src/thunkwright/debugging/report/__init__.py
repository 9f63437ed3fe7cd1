"""One HTML page about one compile. Python gathers the facts as JSON, and the scripts in `web/` draw them."""
