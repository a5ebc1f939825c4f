"""What a net is, and the passes from nets to nets."""
