"""A real Jupyter kernel in a lab."""

from jupyter_client import KernelManager


class Kernel:
    def __init__(self, lab):
        self.manager = KernelManager(transport="ipc", ip=str(lab.folder / "kernel"))
        self.manager.start_kernel(env=lab.env)
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, on_output=lambda message: None):
        outputs = []

        def collect(message):
            outputs.append((message["msg_type"], message["content"]))
            on_output(message)

        self.client.execute_interactive(code, output_hook=collect, timeout=60)
        return dict(outputs)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
