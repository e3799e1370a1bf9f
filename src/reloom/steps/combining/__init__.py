"""`reloom merge`: one model from several. Each method is a file here, and a line of `recipe.METHODS`."""
