package connectx

import "slices"

// Counts is the work that one queue pair has caused across the bus.
type Counts struct {
	// Doorbells counts every ring, and BlueFlameBursts those that brought their entry along.
	Doorbells, BlueFlameBursts uint64
	// The adapter fetches send entries in whole blocks, unless a burst brought them.
	SendEntryBytes, ReceiveEntryBytes uint64
	// DataBytes are those read from memory, for its own requests and for its peer's Reads.
	DataBytes   uint64
	Completions uint64
	// Interrupts counts the completion events that its entries raised.
	Interrupts uint64
}

// QPCounts is the Counts of a queue pair, which may be closed.
type QPCounts struct {
	QP uint32
	Counts
}

// ClosedCounts is the least number of closed queue pairs whose counts are kept.
const ClosedCounts = 256

func (f *Fabric) keepCounts(q *QP) {
	if len(f.closed) == 2*ClosedCounts {
		f.closed = slices.Delete(f.closed, 0, ClosedCounts)
	}
	f.closed = append(f.closed, QPCounts{q.num, q.counts})
}

// Counts returns those of the latest closed queue pairs, and then of the open ones.
func (c Control) Counts() []QPCounts {
	f, unlock := c.locked()
	defer unlock()
	all := slices.Clone(f.closed)
	for _, q := range f.ordered {
		all = append(all, QPCounts{q.num, q.counts})
	}
	return all
}
