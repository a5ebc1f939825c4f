"""Whole training steps: is the gradient that the parameters get the derivative of the loss?"""
