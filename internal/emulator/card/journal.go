package card

import (
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// keptCommands is the least number of commands that the journal holds.
const keptCommands = 2048

// Command is one that the firmware has carried out.
type Command struct {
	Opcode ifc.Opcode
	// Settings is what it asked of a queue, without addresses, numbers and sizes.
	Settings string
}

// note follows a command that succeeded, and so had its full size.
func (f *firmware) note(in []byte) {
	if len(f.journal) == 2*keptCommands {
		f.journal = slices.Delete(f.journal, 0, keptCommands)
	}
	f.journal = append(f.journal, Command{header(in).opcode(), settings(in)})
}

func settings(in []byte) string {
	switch header(in).opcode() {
	case ifc.OpCreateCq:
		return fmt.Sprintf("entry size %d", ifc.CreateCqIn(in).CqContext().CqeSz())
	case ifc.OpModifyCq:
		c := ifc.ModifyCqIn(in).CqContext()
		return fmt.Sprintf("count %d, period %d", c.CqMaxCount(), c.CqPeriod())
	case ifc.OpCreateQp:
		return fmt.Sprintf("transport %d, ECE %#x", ifc.CreateQpIn(in).Qpc().St(), ifc.CreateQpIn(in).Ece())
	case ifc.OpRst2initQp, ifc.OpInit2initQp, ifc.OpInit2rtrQp, ifc.OpRtr2rtsQp:
		move := ifc.Rst2initQpIn(in)
		c := parseQPContext(move.Qpc())
		return fmt.Sprintf("ECE %#x, options %#x, rights %#x, MTU %d, reads %d and %d, timeout %d",
			move.Ece(), move.OptParamMask(), c.Rights, c.MTU, c.InitiatorDepth, c.ResponderResources, c.Timeout)
	}
	return ""
}
