"""What a skill's author imports, and the few modules that it shares with the client. It loads no server code."""
