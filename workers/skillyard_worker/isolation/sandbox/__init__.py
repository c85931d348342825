"""What a runner may touch. The worker draws up the policy, and Landlock and a seccomp filter enforce it."""
