package mlx5_test

import (
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/oracle"
)

// TestMatchesRecordingOfLibmlx5 needs no C, so it also runs on arm64. To see
// the bytes behind a failure, run tests/oracle.
func TestMatchesRecordingOfLibmlx5(t *testing.T) {
	steps := 1 << 15
	if testing.Short() {
		steps = 1 << 12
	}
	for _, scenario := range oracle.Scenarios {
		if testing.Short() && scenario.WrapBits > 16 {
			continue // it takes 16 million completions to get there
		}
		t.Run(scenario.Name, func(t *testing.T) {
			walk, err := oracle.Start(&scenario, oracle.OpenVerbena)
			must.OK(t, err)
			defer func() { must.OK(t, walk.Close()) }()
			for ; walk.Steps <= steps; must.OK(t, walk.Step()) {
				if line, ok := walk.Checkpoint(); ok && !strings.Contains(oracle.Recording, line) {
					t.Fatalf("by step %d the provider has done something that libmlx5 did not", walk.Steps)
				}
			}
			if scenario.WrapBits == 16 && walk.Seen[oracle.Case{What: oracle.SendWrap}] == 0 ||
				scenario.WrapBits == 24 && walk.Seen[oracle.Case{What: oracle.CQWrap}] == 0 {
				t.Error("the walk ended before its counters wrapped")
			}
		})
	}
}
