package oracle

import (
	_ "embed" // for the recording
	"fmt"
)

// Recording has a line for each checkpoint of each scenario, as libmlx5 walked
// it. tests/oracle checks it, and writes it anew when given -update.
//
//go:embed libmlx5.digests
var Recording string

// Checkpoint returns the line for the present step of a walk, if it has one.
// Steps 0, 1, 2, 4, 8 and so on have, and so has the last.
func (w *Walk) Checkpoint() (line string, ok bool) {
	if w.Steps&(w.Steps-1) != 0 && w.Steps != w.scenario.Steps {
		return "", false
	}
	return fmt.Sprintf("%s %d %08x\n", w.scenario.Name, w.Steps, w.digest), true
}
