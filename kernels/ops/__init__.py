"""The built-in operators, a family to a file. Every file here is loaded."""
