"""`perdure replay`: checks a build of an app against exported histories."""
