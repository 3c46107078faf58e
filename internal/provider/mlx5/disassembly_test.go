package mlx5_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// No comparison of memory shows the order or width of stores, or a missing
// fence. These tests read the machine code.

// memoryOrder lists, for each architecture, the instructions of a function
// that store, fence, branch or call, in the order of their addresses.
var memoryOrder = map[string]struct {
	keep      *regexp.Regexp
	functions map[string]string
}{
	"amd64": {
		keep: regexp.MustCompile(`FENCE|^J|^CALL|^RET|^LOCK|^XCHG|^REP|\)$`),
		functions: map[string]string{"ring": `
			MOVL AX, 0(DX); SFENCE; JE
			MOVQ AX, 0(DI); MOVQ AX, 0x8(DI); MOVQ AX, 0x10(DI); MOVQ AX, 0x18(DI)
			MOVQ AX, 0x20(DI); MOVQ AX, 0x28(DI); MOVQ AX, 0x30(DI); MOVQ AX, 0x38(DI); JG
			SFENCE; MOVQ R8, 0x8(BX); RET
			MOVQ AX, 0(DI); JMP`},
	},
	"arm64": {
		keep: regexp.MustCompile(`^D[MS]B|^C?B|^JMP|^CALL|^RET|^V?ST|^MOV.*\)$`),
		functions: map[string]string{
			"ring": `
				DMB $2; MOVW R1, (R4); DSB $14; CBZ
				VST4 64(R7), [V0.D2, V1.D2, V2.D2, V3.D2]; BGT
				DSB $14; MOVD R8, 8(R0); RET
				MOVD R9, (R7); JMP`,
			"fenceStores": "DMB $2; RET",
			"fenceLoads":  "DMB $1; RET",
		},
	},
}

var branchTarget = regexp.MustCompile(`^(J\w+|C?B\w+) .*`)

func TestDoorbellDisassembly(t *testing.T) {
	if testing.Short() {
		t.Skip("it builds for two architectures")
	}
	for arch, want := range memoryOrder {
		t.Run(arch, func(t *testing.T) {
			program := filepath.Join(t.TempDir(), "datapath")
			goCommand(t, arch, "build", "-o", program, "./testdata/datapath")
			for function, listing := range want.functions {
				var got []string
				for _, instruction := range disassemble(t, program, function) {
					if want.keep.MatchString(instruction) {
						got = append(got, branchTarget.ReplaceAllString(instruction, "$1"))
					}
				}
				if diff := cmp.Diff(regexp.MustCompile(`[;\n]\s*`).Split(strings.TrimSpace(listing), -1), got); diff != "" {
					t.Errorf("%s (-want +got):\n%s", function, diff)
				}
			}
			if arch == "arm64" {
				checkFenceCalls(t, program)
			}
		})
	}
}

func TestPostsAndPollsAreInlined(t *testing.T) {
	if testing.Short() {
		t.Skip("it runs the compiler")
	}
	decisions := goCommand(t, "", "build", "-gcflags=-m", "../../../uverbs")
	for _, method := range []string{"(*QP).PostSend", "(*QP).PostRecv", "(*CQ).Poll"} {
		if !strings.Contains(decisions, "can inline "+method+"\n") {
			t.Errorf("%s costs a call of its own", method)
		}
	}
}

func checkFenceCalls(t *testing.T, program string) {
	// A poll fences before each entry's body, and before each store to its record.
	for function, want := range map[string]struct {
		fence string
		calls int
	}{
		`\(\*QP\).PostRecv`: {"fenceStores", 1}, `\(\*QP\).postLists`: {"fenceStores", 1}, `\(\*SRQ\).PostRecv`: {"fenceStores", 1},
		`\(\*CQ\).Poll`: {"fenceLoads", 4},
	} {
		if got := strings.Count(strings.Join(disassemble(t, program, function), "\n"), "mlx5."+want.fence); got != want.calls {
			t.Errorf("%s calls %s %d times, want %d", function, want.fence, got, want.calls)
		}
	}
}

// disassemble returns the instructions of a function.
func disassemble(t *testing.T, program, function string) (instructions []string) {
	listing := goCommand(t, "", "tool", "objdump", "-s", `mlx5\.`+function+`(\.abi0)?$`, program)
	for line := range strings.Lines(listing) {
		// The columns are source, address, bytes and text. The wrapper that the
		// compiler adds for Go's calling convention has no source.
		if columns := strings.Fields(line); len(columns) > 3 && strings.HasPrefix(columns[1], "0x") && !strings.HasPrefix(columns[0], "<") {
			instructions = append(instructions, strings.Join(columns[3:], " "))
		}
	}
	return instructions
}

func goCommand(t *testing.T, arch string, args ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), "go", args...)
	if arch != "" {
		command.Env = append(os.Environ(), "GOOS=linux", "GOARCH="+arch, "CGO_ENABLED=0")
	}
	out, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, out)
	}
	return string(out)
}
