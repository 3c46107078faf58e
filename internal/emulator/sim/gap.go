package sim

// Gap is a moment on a waiter's way to sleep.
type Gap uint8

const (
	// BeforeArm is after the last empty poll, and before the arming takes effect.
	BeforeArm Gap = iota
	// AfterArm is after the arming, and before the poll that must follow it.
	AfterArm
	// BeforeSleep is at the start of a read of a completion channel.
	BeforeSleep
)

// OnGap calls hook on the waiter's goroutine in each Gap. The hook may call the
// Kernel, to Step or Release a completion into the gap. Nil removes it.
func (k *Kernel) OnGap(hook func(Gap)) { k.onGap.Store(&hook) }

func (k *Kernel) gap(gap Gap) {
	if hook := k.onGap.Load(); hook != nil && *hook != nil {
		(*hook)(gap)
	}
}
