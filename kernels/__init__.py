"""How an operator is declared, and the built-in ones."""
