"""tensorweld's passes in the place of other projects' own. docs/stacks.md has a section for each.

Each module imports its project only when it is used.
"""
