package sys

import (
	"os"
)

// hostKernel is the operating system that the process runs on.
type hostKernel struct{ ledger Ledger }

var host = new(hostKernel)

func (*hostKernel) PageSize() int              { return os.Getpagesize() }
func (h *hostKernel) Ledger() *Ledger          { return &h.ledger }
func (*hostKernel) DoorbellHook() DoorbellHook { return nil }

// Host returns the operating system's own Kernel, whichever is current.
func Host() Kernel { return host }
