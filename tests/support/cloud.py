"""A cloud for Ray's autoscaler, whose machines are processes on this one."""

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LocalCloud(FakeMultiNodeProvider):
    def non_terminated_nodes(self, tag_filters):
        """As a real cloud does, and Ray's stand-in does not, stop listing a machine that died."""
        with self.lock:
            for name, machine in list(self._nodes.items()):
                if "node" in machine and "raylet" in dict(machine["node"].dead_processes()):
                    self.terminate_node(name)
            return super().non_terminated_nodes(tag_filters)
