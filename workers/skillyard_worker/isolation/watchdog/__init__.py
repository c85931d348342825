"""The process that kills runners on time, even when the worker is frozen or dead, and the line to it."""
