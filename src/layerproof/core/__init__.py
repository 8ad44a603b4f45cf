"""What every other package uses: errors, rules and findings, the stages' names, progress and timing."""
