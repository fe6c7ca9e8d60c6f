"""The machines and strategies that vLLM's recipe format knows, as of August 2026."""

from dataclasses import dataclass

STRATEGIES = (
    "single_node_tp",
    "single_node_tep",
    "single_node_dep",
    "single_node_dpa_tp",
    "single_node_tp_replicas",
    "multi_node_tp",
    "multi_node_tep",
    "multi_node_dep",
    "multi_node_tp_pp",
    "multi_node_tp_dp",
    "pd_cluster",
)


@dataclass(frozen=True)
class Hardware:
    name: str
    generation: str = ""
    brand: str = ""
    is_common: bool = False
    """Offered for every recipe. Any other only where the recipe names it."""

    @property
    def keys(self) -> tuple[str, ...]:
        """By which a recipe can speak of it, the most exact first."""
        return tuple(filter(None, (self.name, self.generation, self.brand)))

    @property
    def needs_plugin(self) -> bool:
        return self.generation in ("tpu", "npu")


def _family(brand: str, generation: str, common: str = "", others: str = "") -> list[Hardware]:
    return [Hardware(name, generation, brand, name in common.split()) for name in f"{common} {others}".split()]


HARDWARE = (
    *_family("nvidia", "hopper", "h100 h200"),
    *_family("nvidia", "blackwell", "b200 gb200 b300 gb300", "dgx_station_gb300 dgx_spark_gb10 rtx_5090 rtx_5090_2x"),
    *_family("nvidia", "blackwell", others="rtx_pro_5000 rtx_pro_5000_4x rtx_pro_6000 rtx_pro_6000_2x rtx_pro_6000_8x"),
    *_family("nvidia", "ada", others="rtx_4090_2x"),
    *_family("amd", "amd", "mi300x mi325x mi355x"),
    *_family("google", "tpu", others="trillium ironwood"),
    *_family("intel", "cpu", others="xeon5 xeon6"),
    *_family("intel", "xpu", others="arc_pro_b60 arc_pro_b70"),
    *_family("huawei", "npu", others="ascend_950pr"),
)
HARDWARE_KEYS = frozenset(key for hardware in HARDWARE for key in hardware.keys) | {"default"}
