"""One adapter for each kind of tensor, all behind the protocol in `plain.py`."""
