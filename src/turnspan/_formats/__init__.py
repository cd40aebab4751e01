"""Reading and writing the wire formats of model APIs, and pricing a call."""
