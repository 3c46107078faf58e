package mlx5

import (
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// timedCQ also reads the stamp in each entry. It is a type of its own, so that the
// poll of any other queue need not ask.
type timedCQ struct {
	*CQ
	rule  *abi.Mlx5IbClockInfo
	times []time.Time
}

// CreateTimedCQ implements provider.Clock.
func (c *context) CreateTimedCQ(depth int, create provider.CQCommand) (provider.TimedCQ, error) {
	rule, err := c.clock.sharedRule()
	if err != nil {
		return nil, err
	}
	cq, err := c.createCQ(depth, create)
	if err != nil {
		return nil, err
	}
	return &timedCQ{CQ: cq, rule: rule}, nil
}

// ringOf returns the ring of either kind of queue.
func ringOf(queue provider.CQ) *CQ {
	if timed, ok := queue.(*timedCQ); ok {
		return timed.CQ
	}
	cq, _ := queue.(*CQ)
	return cq
}

func (c *timedCQ) Times() []time.Time { return c.times }

// Poll reads each entry again after it has been given back. The ring has one entry more
// than its depth, so the adapter does not write the latest of those.
func (c *timedCQ) Poll(first *work.Completion, room int) (int, error) {
	into := unsafe.Slice(first, room)
	c.times = c.times[:0]
	var rule clockRule
	for i := range into {
		if n, _ := c.CQ.Poll(&into[i], 1); n == 0 {
			break
		}
		if i == 0 {
			rule = readRule(c.rule)
		}
		// In a failed entry, the syndromes lie where the stamp would.
		var when time.Time
		if entry := c.entry(c.consumer - 1); into[i].Status == work.Success {
			when = rule.time(join(load32(entry, cqeTimestamp), load32(entry, cqeTimestamp+4)))
		}
		c.times = append(c.times, when)
	}
	if err := c.gate.Err(); err != nil {
		c.times = c.times[:0]
		return 0, err
	}
	return len(c.times), nil
}
