method: ghost
