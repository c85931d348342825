"""What the workflow editor needs beyond the checker, the drafts and the test runs."""
