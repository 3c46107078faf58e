package connectx

import "time"

// MaxModerationCount and MaxModerationPeriod, in microseconds, are what their fields hold.
const (
	MaxModerationCount  = 1<<16 - 1
	MaxModerationPeriod = 1<<12 - 1
)

// moderation holds a CQ's event back.
type moderation struct {
	count  int
	period time.Duration

	waiting int         // entries that the event will announce
	timer   *time.Timer // nil while none waits
}

// Moderate holds each event back until count entries wait, or for period. Either being
// zero ends that.
func (c *CQ) Moderate(count int, period time.Duration) {
	c.moderation.count, c.moderation.period = count, period
}

// announce raises the event for more entries, now or later.
func (c *CQ) announce(entries int) {
	m := &c.moderation
	m.waiting += entries
	if m.period == 0 || m.waiting >= m.count {
		c.fire()
		return
	}
	if m.timer != nil {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(m.period, func() {
		c.adapter.fabric.lock.Lock()
		defer c.adapter.fabric.lock.Unlock()
		if m.timer == timer {
			c.fire()
		}
	})
	m.timer = timer
}

func (m *moderation) stop() {
	if m.timer != nil {
		m.timer.Stop()
	}
	m.waiting, m.timer = 0, nil
}
