"""What the answers show: scores, intervals, the verdict, tables and plots."""
