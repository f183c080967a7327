def squared(error):
    return error**2
