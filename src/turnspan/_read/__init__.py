"""Reading what models, tools and loops say. Nothing here keeps any state of a run."""
