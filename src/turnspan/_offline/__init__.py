"""Commands and test tools. A traced program never imports them."""
