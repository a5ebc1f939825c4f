"""The method, on flat arrays. It knows no operator and no framework."""
