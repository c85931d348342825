"""Tables of calls and of the policies that govern them."""
