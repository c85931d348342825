"""Messages that leave a process: to the broker, to waiting callers, to Flower and to webhooks."""
