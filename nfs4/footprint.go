package nfs4

import (
	"slices"
	"strings"
)

// footprint is what a COMPOUND touches, noted as its operations are encoded. It
// decides which later calls must wait for one that is in doubt.
type footprint struct {
	start       handle   // of the last PUTFH; none after OPEN, whose name stands for its file
	changesFile bool     // the data or attributes of start
	endsFile    bool     // commits or closes start
	observes    bool     // reads data or attributes
	passes      []string // names that it looks up
	changes     []string // names that it makes, removes or moves
}

func (f *footprint) reset() { *f = footprint{passes: f.passes[:0], changes: f.changes[:0]} }

func (f *footprint) clone() footprint {
	kept := *f
	kept.passes, kept.changes = slices.Clone(f.passes), slices.Clone(f.changes)
	return kept
}

func (f *footprint) changesAnything() bool { return f.changesFile || len(f.changes) > 0 }

// follows tells whether it matters that f runs after earlier. Names are compared
// without their directories, since many paths can lead to one.
func (f *footprint) follows(earlier *footprint) bool {
	if earlier.changesFile && f.start != "" && earlier.start == f.start && (f.changesFile || f.endsFile) {
		return true
	}
	return shareName(earlier.changes, f.changes) || shareName(earlier.changes, f.passes) ||
		earlier.changesAnything() && shareName(earlier.passes, f.changes)
}

// shareName ignores case, as some servers do.
func shareName(some, others []string) bool {
	return slices.ContainsFunc(some, func(name string) bool {
		return slices.ContainsFunc(others, func(other string) bool { return strings.EqualFold(name, other) })
	})
}
