"""Whether the judge's verdicts and times are right."""
