"""What an engine would do with the image, done to this checkout."""

import psutil

from tests.deploy.files import entrypoint, instruction


class Container:
    """The image's entry point as process 1 of a new host, with the image's user and a read-only root."""

    def __init__(self, network, name, arguments, variables, cache, scratch):
        self.host = network.add_host(name)
        self.name, self.address = name, self.host.address
        for directory in (cache, scratch):
            self.host.run("mount", "--bind", directory, directory)
        self.host.run("mount", "--options", "remount,bind,ro", "/")

        user, group = instruction("USER").split(":")
        first = ["unshare", "--pid", "--fork", "--mount-proc"]
        unprivileged = ["unshare", f"--map-user={user}", f"--map-group={group}"]
        variables = variables | {"PD_CACHE_DIR": str(cache), "TMPDIR": str(scratch)}
        self.process = self.host.start(*first, *unprivileged, *entrypoint(), *arguments, **variables)

    def terminate(self):
        [unshare] = psutil.Process(self.process.popen.pid).children()
        [first] = unshare.children()
        first.terminate()

    def exit_status(self):
        return self.process.popen.wait(60)
