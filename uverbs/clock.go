package uverbs

import (
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/provider"
)

var errNoClock = fmt.Errorf("%w: the device has no clock, and gives no timestamps", ErrUnsupported)

func (d *Device) clock() (provider.Clock, error) {
	if clock, ok := d.provider.(provider.Clock); ok && d.attr.ClockKHz != 0 {
		return clock, nil
	}
	return nil, errNoClock
}

// Now reads the clock of [CQ.Times]. That is the adapter's PTP clock: Linux sets it when
// the driver loads, and it drifts from the host's unless a program such as phc2sys steers
// it. Only the first call makes system calls, but each waits for the bus.
func (d *Device) Now() (now time.Time, err error) {
	err = d.do("read the clock", func() error {
		clock, err := d.clock()
		if err == nil {
			now, err = clock.Now()
		}
		return err
	})
	return now, err
}

// Times returns when the device wrote each completion that the latest Poll or Wait
// returned, by the clock of [Device.Now]. A failed completion has the zero time. The slice
// holds until the next poll, and is nil without [CQConfig.Timestamps].
func (cq *CQ) Times() []time.Time {
	if timed, ok := cq.ring.(provider.TimedCQ); ok {
		return timed.Times()
	}
	return nil
}
