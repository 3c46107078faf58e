package main

import (
	"os"
	"strings"
	"testing"

	nfs "github.com/willscott/go-nfs"
)

func TestClientsNamesReachTheLogQuoted(t *testing.T) {
	var log strings.Builder
	logTo(&log)
	defer logTo(os.Stderr)
	nfs.Log.Errorf("Error Creating: %v", "\x1b[2J")
	if !strings.Contains(log.String(), `\x1b[2J`) {
		t.Errorf("the log has %q", log.String())
	}
}
