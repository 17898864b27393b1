method: materialize
