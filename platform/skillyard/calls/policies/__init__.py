"""One rule a module. `base` has their interface, and `server.engine` lists them in the order of asking."""
