method: bookkeeping
