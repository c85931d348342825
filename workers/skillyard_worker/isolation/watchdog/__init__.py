"""The process that kills runners on time, even when the worker is frozen or dead, and the worker's end of it."""
