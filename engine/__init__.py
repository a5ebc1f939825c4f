"""Networks, their backward, the executor and the checker."""
