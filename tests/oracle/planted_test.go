package oracle

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

// bug replaces one expression of the provider. In code, « and » mark it within
// enough text to find it by.
type bug struct{ name, scenario, file, code, wrong string }

var bugs = []bug{
	{"send record counts past 16 bits", "wrap16", "send.go", "«uint32(uint16(s.bell.count + uint32(size+blockSize-1)/blockSize))»", "s.bell.count + uint32(size+blockSize-1)/blockSize"},
	{"send record counts requests", "transports", "send.go", "s.bell.count + «uint32(size+blockSize-1)/blockSize»", "1"},
	{"receive record is sign-extended", "wrap16", "recv.go", "ReverseBytes32(«uint32(count)»)", "uint32(int16(count))"},
	{"CQ record counts past 24 bits", "wrap24", "cq.go", "ReverseBytes32(«c.consumer & max24»)", "c.consumer"},
	{"arming counts past 24 bits", "wrap24", "cq.go", "armSequenceShift | «c.consumer&max24»", "c.consumer"},
	{"key list does not wrap", "transports", "send.go", "s.at(«offset + 2*blockSize»)", "min(offset+2*blockSize, s.bell.mask+1-blockSize)"},
	{"inline data does not wrap", "transports", "inline.go", "ring, «(offset+position)&mask»)", "min(offset+position, mask+1-segmentSize)"},
	{"empty SGE is sent", "transports", "send.go", "«sge.Len != 0» {", "true"},
	{"a pair of SGEs is the first one twice", "transports", "send.go", "setData(&sges[«1»])", "0"},
	{"short receive list has no end", "transports", "recv.go", "if «used < room»", "false"},
	{"no fence after a bind", "transports", "send.go", "s.bell.last = «f.next»", "0"},
	{"user's fence is the kernel's plain one", "transports", "opcodes.go", "control |= «controlFence»", "uint32(0x40)"},
	{"invalidation completes as a bind", "transports", "opcodes.go", "completes: «work.OpLocalInvalidate»", "work.OpBind"},
	{"invalidation does not check the queue pair", "transports", "window.go", "umrInline|«umrCheckQP»", "uint32(0)"},
	{"window keeps its old key", "transports", "window.go", "«bind.NewKey»&0xff", "0"},
	{"no room for binds", "transports", "geometry.go", "header := «bindSegments * segmentSize»", "3 * segmentSize"},
	{"completion retires one request", "transports", "sendqueue.go", "out.ID = «slot.retires»", "s.tail + 1"},
	{"a flush is a general error", "transports", "cqe.go", "0x05: «work.StatusFlushed»", "work.StatusGeneral"},
	{"new CQ is zeros", "transports", "cq.go", "= «cqeInvalid << 4»", "byte(0)"},
	{"owner bit never flips", "transports", "cqe.go", "last^«index*c.toOwnerBit»", "0"},
	{"kernel is asked for every entry", "transports", "cq.go", "create(«entries-1»", "entries"},
	{"scatter to CQE is on", "transports", "qp.go", "«abi.MLX5_QP_FLAG_UAR_PAGE_INDEX»", "uint32(abi.MLX5_QP_FLAG_UAR_PAGE_INDEX | abi.MLX5_QP_FLAG_SCATTER_CQE)"},
	{"immediate data is not swapped", "transports", "cqe.go", "«load32(entry, cqeImm)»", "bits.ReverseBytes32(load32(entry, cqeImm))"},
	{"atomic operands change places", "transports", "send.go", "set(«wr.Operand»", "wr.Compare"},
	{"a batch goes to BlueFlame", "transports", "sendqueue.go", "if «posted > 1»", "false"},
	{"a register's half is forgotten", "transports", "registers.go", "append(r.free, «back»)", "register{back.uar, unsafe.Add(back.address, -int(uintptr(back.address)&back.half)), back.half}"},
	{"UARs of a large page overlap", "large-pages", "registers.go", "«uar*uarSize»", "0"},
	{"arming ignores events", "transports", "cq.go", "«c.events.Load()»", "0"},
	{"reset keeps completions", "transports", "cq.go", "if «c.gate.IsShut()»", "true"},
	{"version 0 goes by the user index", "cqe-version-0", "cq.go", "if «c.namesByIndex»", "true"},
	{"a shared entry names itself as the next", "shared", "srq.go", "bits.ReverseBytes16(«s.held»)", "(s.held - 1) & uint16(s.slots.mask)"},
	{"a new queue pair does not ask for ECE", "extras", "qp.go", "request.EceOptions = «eceVersion1»", "uint32(0)"},
	{"agreed options are not read", "extras", "ece.go", "q.eceOptions = «response.EceOptions»", "options"},
	{"a stamp is never before the rule", "extras", "clock.go", "«ahead <= r.Mask/2»", "true"},
	{"the clock's fraction is dropped", "extras", "clock.go", "bits.Add64(low, «r.Frac»", "0"},
	{"RoCE's service level is not shifted", "transports", "address.go", "«spec.SL & 7 << 1»", "spec.SL & 7"},
	{"InfiniBand has no GRH bit", "infiniband", "address.go", "flow |= «vectorHasGRH»", "uint32(0)"},
}

const (
	providerDir = "../../internal/provider/mlx5"
	bugVariable = "VERBENA_PLANTED_BUG"
	// plantSource joins the provider, so that one build serves every bug.
	plantSource = `package mlx5

import "os"

var planted = os.Getenv("` + bugVariable + `")

func plant[T any](name string, right, wrong T) T {
	if name == planted {
		return wrong
	}
	return right
}
`
)

func TestOracleCatchesPlantedBugs(t *testing.T) {
	if testing.Short() {
		t.Skip("it builds the oracle again")
	}
	binary := buildWithBugs(t)
	run := func(name, scenario string) ([]byte, error) {
		command := exec.CommandContext(t.Context(), binary, "-test.timeout=2m", "-test.run=^TestProviderMatchesLibmlx5$/^"+scenario+"$")
		command.Env = append(os.Environ(), bugVariable+"="+name)
		return command.CombinedOutput()
	}
	if out, err := run("", "large-pages"); err != nil {
		t.Fatalf("with no bug chosen: %v\n%s", err, out)
	}
	verdict := regexp.MustCompile(differenceMark + `.*`)
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			out, err := run(b.name, b.scenario)
			if err == nil || !verdict.Match(out) {
				t.Fatalf("the oracle saw no difference: %v\n%s", err, out)
			}
			t.Logf("%s", verdict.Find(out))
		})
	}
}

func buildWithBugs(t *testing.T) (binary string) {
	sources := map[string]string{"planted.go": plantSource}
	for _, b := range bugs {
		if sources[b.file] == "" {
			source, err := os.ReadFile(filepath.Join(providerDir, b.file))
			must.OK(t, err)
			sources[b.file] = string(source)
		}
		before, rest, _ := strings.Cut(b.code, "«")
		right, after, _ := strings.Cut(rest, "»")
		if !strings.Contains(sources[b.file], before+right+after) {
			t.Fatalf("%s no longer has %s", b.file, b.code)
		}
		sources[b.file] = strings.Replace(sources[b.file], before+right+after, fmt.Sprintf("%splant(%q, %s, %s)%s", before, b.name, right, b.wrong, after), 1)
	}
	dir, replace := t.TempDir(), map[string]string{}
	for name, source := range sources {
		original, err := filepath.Abs(filepath.Join(providerDir, name))
		must.OK(t, err)
		replace[original] = filepath.Join(dir, name)
		must.OK(t, os.WriteFile(replace[original], []byte(source), 0o600))
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replace})
	must.OK(t, err)
	overlayPath, binary := filepath.Join(dir, "overlay.json"), filepath.Join(dir, "oracle.test")
	must.OK(t, os.WriteFile(overlayPath, overlay, 0o600))
	if out, err := exec.CommandContext(t.Context(), "go", "test", "-c", "-vet=off", "-overlay", overlayPath, "-o", binary).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return binary
}
