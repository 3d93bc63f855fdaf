"""PuffeRL's rollout: one run of steps for each agent."""
