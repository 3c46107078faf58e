// Plant shows that the explorers find recovery bugs. It plants them one at a
// time through an overlay, so the checkout does not change. Arguments choose
// bugs by name.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const seeds = "20000"

var (
	failedSeed = regexp.MustCompile(`(?:TestSeeds/|VERBENA_SEED"?[=:] ?"?|seed:)(\d+)`)
	symptom    = regexp.MustCompile(`(?:FAILURE:|panic:|fatal error:) .{1,120}`)
	replayRun  = regexp.MustCompile(`FAIL: TestSeeds/run_(\d+)`)
)

func main() {
	status := 0
	for _, b := range bugs {
		if len(os.Args) > 1 && !slices.Contains(os.Args[1:], b.name) {
			continue
		}
		finding, err := b.hunt()
		if err != nil {
			finding, status = "NOT FOUND: "+err.Error(), 1
		}
		fmt.Printf("%-22s %s\n", b.name, finding)
	}
	os.Exit(status)
}

// hunt explores with the bug in place, and replays the seed that fails.
func (b bug) hunt() (finding string, err error) {
	scratch, err := os.MkdirTemp("", "plant")
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	explorer, err := b.build(scratch)
	if err != nil {
		return "", err
	}
	// No explorer needs a guest.
	if err := os.Setenv("VERBENA_DEVICE", "none"); err != nil {
		return "", err
	}
	output, err := exec.Command(explorer, "-test.run=TestSeeds", "-seeds", seeds).CombinedOutput()
	seed := failedSeed.FindSubmatch(output)
	if err == nil || seed == nil {
		return "", fmt.Errorf("none of %s seeds failed: %.300s", seeds, output)
	}
	replay := exec.Command(explorer, "-test.run=TestSeeds")
	replay.Env = append(os.Environ(), "VERBENA_SEED="+string(seed[1]))
	again, err := replay.CombinedOutput()
	if err == nil {
		return "", fmt.Errorf("seed %s failed, but its replay passed", seed[1])
	}
	replayed := "replays"
	if run := replayRun.FindSubmatch(again); run != nil {
		replayed += " in run " + string(run[1])
	}
	return fmt.Sprintf("seed %s, %s: %s", seed[1], replayed, symptom.Find(output)), nil
}

func (b bug) build(scratch string) (explorer string, err error) {
	directory, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/verbena-rdma/verbena").Output()
	if err != nil {
		return "", err
	}
	root := strings.TrimSpace(string(directory))
	original := filepath.Join(root, b.file)
	source, err := b.plantedSource(root)
	if err != nil {
		return "", err
	}
	planted, overlay, explorer := filepath.Join(scratch, "planted.go"), filepath.Join(scratch, "overlay.json"), filepath.Join(scratch, "explore.test")
	replacements, err := json.Marshal(map[string]map[string]string{"Replace": {original: planted}})
	if err = errors.Join(err,
		os.WriteFile(planted, source, 0o600),
		os.WriteFile(overlay, replacements, 0o600)); err != nil {
		return "", err
	}
	output, err := exec.Command("go", "test", "-C", root, "-c", "-vet=off", "-overlay", overlay, "-o", explorer, b.explorer()).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, output)
	}
	return explorer, nil
}
