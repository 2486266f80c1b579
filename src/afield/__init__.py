"""Train image classifiers that keep working on domains they never saw."""
