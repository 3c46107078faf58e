package connectx

import "time"

// ClockKHz is the rate of an adapter's clock: five ticks in 32 ns.
const ClockKHz = 156_250

// Ticks returns how far the clock advances in a time.
func Ticks(elapsed time.Duration) uint64 { return uint64(elapsed) * 5 / 32 }
