width = 16


class Schedule:
    def __init__(self, rate):
        self.rate = rate

    def at(self, step):
        return self.rate / (width + step)
