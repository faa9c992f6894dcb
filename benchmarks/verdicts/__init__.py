"""`make verdicts`: scores the findings on generated jobs whose truth is known. docs/verdicts.md has the method."""
