package rdmanl

import (
	"fmt"

	"github.com/mdlayher/netlink"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// Counters returns a port's hardware counters by the driver's names for them,
// as `rdma statistic` does.
func (c *Conn) Counters(device uint32, port int) (map[string]uint64, error) {
	r := deviceRequest(abi.RDMA_NLDEV_CMD_STAT_GET, 0, device)
	r.Uint32(abi.RDMA_NLDEV_ATTR_PORT_INDEX, uint32(port))
	counters, err := get(c, r, readCounters)
	return counters, c.failOn(device, fmt.Sprintf("read the counters on port %d", port), err)
}

func readCounters(a attributes) map[string]uint64 {
	return counts(a, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY,
		abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE)
}

// CounterSet is the counters that a group of queue pairs shares.
type CounterSet struct {
	ID       uint32
	Port     int
	QPs      []QPRange
	Counters map[string]uint64
}

func readCounterSets(a attributes) []CounterSet {
	return table(a, abi.RDMA_NLDEV_ATTR_STAT_COUNTER, abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ENTRY, func(a attributes) CounterSet {
		return CounterSet{
			ID:       a.u32(abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ID),
			Port:     int(a.u32(abi.RDMA_NLDEV_ATTR_PORT_INDEX)),
			QPs:      readQPRanges(a),
			Counters: readCounters(a),
		}
	})
}

// QPCounters lists the counter sets that an administrator has bound to queue
// pairs, as `rdma statistic qp` does. rxe has none.
func (c *Conn) QPCounters(device uint32) ([]CounterSet, error) {
	r := deviceRequest(abi.RDMA_NLDEV_CMD_STAT_GET, netlink.Dump, device)
	r.Uint32(abi.RDMA_NLDEV_ATTR_STAT_RES, abi.RDMA_NLDEV_ATTR_RES_QP)
	sets, err := list(c, r, readCounterSets)
	return sets, c.failOn(device, "list queue pair counters", err)
}
