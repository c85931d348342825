"""What a runner may touch: the worker draws up the policy, and the runner binds itself with Landlock."""
