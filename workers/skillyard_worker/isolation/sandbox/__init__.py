"""What a runner may touch. The worker builds the policy, and Landlock and a seccomp filter enforce it."""
